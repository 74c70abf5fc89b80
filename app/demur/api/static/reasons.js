/** @file The label of each reason code. */

export const REASON_LABELS = {
  // Abstentions
  low_evidence: "Too little evidence",
  low_confidence: "Confidence too low",
  conflicting_clips: "The clips disagree",
  outside_domain: "Not an image that this model can judge",
  no_clinical_model: "No model for real patients is installed",
  view_unverified: "The view is not verified",
  no_usable_clips: "No clip could be used",
  incomplete_study: "Part of the study could not be read",
  not_calibrated: "The model is not calibrated",
  not_validated: "Not validated to rule this out",
  // Clips and radiographs that were not used for their study's result
  still: "A still image",
  too_short: "Too short",
  no_motion: "No motion",
  colour_doppler: "Colour Doppler",
  spectral_doppler: "Spectral Doppler",
  m_mode: "M-mode",
  split_screen: "A split screen",
  other_view: "Not a view that the model grades",
  transoesophageal: "Transoesophageal",
  volume: "Slices of a 3-D volume",
  stress: "A stress echo",
  contrast: "A contrast echo",
  paediatric: "A child",
  unsupported_view: "Not a frontal view",
  unsupported_body_part: "Not the chest",
  unsupported_series: "A processed copy",
  for_processing: "Raw detector data",
};
