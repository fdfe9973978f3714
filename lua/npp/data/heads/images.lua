-- Rows for image classification.
return require "npp.data.heads.labelled_files" { media = { image = "image" } }
