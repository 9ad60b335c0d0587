"""Works out which memory a call will read and write, by following its integer instructions on paper."""
