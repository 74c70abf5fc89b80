"""Writers that serialise a prediction as JSON, CSV, FHIR or DICOM."""
