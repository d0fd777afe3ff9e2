"""What a run tells its user: metrics, the terminal, the HTML page."""
