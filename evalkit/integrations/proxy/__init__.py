"""This package sits between an agent and its model: it sees each call, records it, and replays main's."""
