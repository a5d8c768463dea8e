"""Views turn a result into text, HTML, figures, Markdown and JUnit. Nothing here computes a score."""
