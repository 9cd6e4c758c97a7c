"""The synthetic samples: nuclei, HEp-2 fields and an H&E follicle."""
