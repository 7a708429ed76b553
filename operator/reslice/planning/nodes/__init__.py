"""One node: from its status and pods (`survey.py`) to its next spec (`specs.py`)."""
