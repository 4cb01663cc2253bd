"""The vocabulary: values and small services that every other layer shares."""
