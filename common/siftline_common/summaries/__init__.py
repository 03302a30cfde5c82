"""Small summaries of all of a site's traffic, which merge by addition."""
