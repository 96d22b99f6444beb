"""Losses, metrics, schedules, batches and callbacks for `model.fit`."""
