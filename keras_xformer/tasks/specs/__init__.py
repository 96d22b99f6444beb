"""What the rest of the package asks about a task. Each task has a file here, with a `Spec`."""
