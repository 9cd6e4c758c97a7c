"""Viewer-independent study state: annotations, undo, live prediction, review and persistence."""
