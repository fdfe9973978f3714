-- Rows for token classification by a model that sees a picture.
return require "npp.data.heads.with_picture"(require "npp.data.heads.words")
