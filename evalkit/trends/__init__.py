"""The history of main's runs, and the signals read from it."""
