"""A suite's GitHub workflows, and their steps before and after the gate."""
