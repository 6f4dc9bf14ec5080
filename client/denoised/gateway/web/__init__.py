"""What every HTTP route shares: the checks at the door, bodies, errors and event streams."""
