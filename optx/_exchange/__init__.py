"""What workers send to each other: collectives, top-k selection and wire formats."""
