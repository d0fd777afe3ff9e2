"""The worker pool. Only this package imports Ray, and only for a run that has workers."""
