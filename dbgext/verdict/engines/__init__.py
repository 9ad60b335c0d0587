"""An engine that was traced with --at, against a model of which every operator was recorded."""
