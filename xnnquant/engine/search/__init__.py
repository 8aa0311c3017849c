"""The one search for precisions: measure a table, choose from it for a budget, and then build and correct."""
