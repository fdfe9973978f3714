-- Rows for audio classification. Each window of a long recording may be a row, with its label.
return require "npp.data.heads.labelled_files" {
  media = { audio = "audio" },
  long_audio = { "error", "truncate", "split" },
}
