"""The planner works from these running estimates of cost and acceptance."""
