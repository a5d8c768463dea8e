"""Pull-request comments, issues and workflow templates."""
