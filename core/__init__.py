"""What every layer needs: errors, files and the registry class."""
