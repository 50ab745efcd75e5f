"""`gptoss-compile serve`."""
