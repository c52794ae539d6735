"""Finding a daemon, starting one, and talking to it over REST."""
