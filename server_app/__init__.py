"""The Flower ServerApp: roster, schedules and checkpoints. It never opens an image."""
