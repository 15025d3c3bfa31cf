"""The backend that lives in this process."""
