# Completion for npplua. The options are read from its --help.
_npplua() {
  local word=${COMP_WORDS[COMP_CWORD]} commands="bench chat doctor merge plan" command=() choices
  ((COMP_CWORD > 1)) && [[ " $commands " == *" ${COMP_WORDS[1]} "* ]] && command=("${COMP_WORDS[1]}")
  if [[ $word == -* ]] && ((COMP_CWORD == 1 || ${#command[@]})); then
    choices=$("$1" "${command[@]}" --help 2>/dev/null | grep -oE -- '--[a-z][a-z0-9-]*' | sort -u)
    mapfile -t COMPREPLY < <(compgen -W "$choices" -- "$word")
  elif ((COMP_CWORD == 1)); then
    compopt -o filenames 2>/dev/null
    mapfile -t COMPREPLY < <(
      compgen -W "$commands" -- "$word"
      compgen -f -X '!*.lua' -- "$word"
      compgen -d -- "$word"
    )
  fi
}
complete -o default -F _npplua npplua
