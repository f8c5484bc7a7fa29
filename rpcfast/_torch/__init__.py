"""The parts that need torch. Each is imported on first need."""
