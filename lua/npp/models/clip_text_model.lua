-- CLIP's text tower by itself.
return require "npp.models.clip_tower" "text"
