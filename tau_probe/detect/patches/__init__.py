"""Local defects: models of known patches, heat maps, and how well maps match masks."""
