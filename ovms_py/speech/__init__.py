"""What a loaded speech model does, and audio as files hold it."""
