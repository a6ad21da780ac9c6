"""The steps that absent rows have missed. It knows no optimizer, only a row step."""
