"""Images: where they come from, how they are cut into tasks, and batch augmentation."""
