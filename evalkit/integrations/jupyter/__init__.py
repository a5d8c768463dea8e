"""What the notebooks need of Jupyter and papermill."""
