"""SiMO: collaborative 3D detection that keeps working when a sensor or a vehicle drops out."""
