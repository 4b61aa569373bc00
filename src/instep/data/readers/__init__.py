"""The file formats that data comes in. Each reader streams records, whatever their dataset format."""
