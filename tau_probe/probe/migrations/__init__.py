"""What it takes to open, score and update probes of earlier formats."""
