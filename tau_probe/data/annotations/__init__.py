"""Detection sets: COCO, YOLO and Pascal VOC."""
