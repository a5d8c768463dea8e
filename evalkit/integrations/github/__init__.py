"""This package writes a suite's GitHub workflows, and does their steps before and after the gate."""
