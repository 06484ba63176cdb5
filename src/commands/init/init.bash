# shellcheck shell=bash
# For ~/.bashrc: eval "$(vramguard init bash)"

# An alias or function of your own stays as it is. Bash completes an alias by its name, so the tools' completions work.
_vramguard_tools=(@TOOLS@)
for _vramguard_tool in "${_vramguard_tools[@]}"; do
    if ! alias "$_vramguard_tool" >/dev/null 2>&1 && ! declare -F "$_vramguard_tool" >/dev/null 2>&1; then
        # shellcheck disable=SC2139 # The name is meant to expand now.
        alias "$_vramguard_tool"=@PROGRAM@" $_vramguard_tool"
    fi
done
unset _vramguard_tool

# @COMPLETIONS@

# The words after a tool's name are the tool's to complete.
_vramguard_or_tool() {
    local at
    for ((at = 1; at < COMP_CWORD; at++)); do
        if [[ " ${_vramguard_tools[*]} " == *" ${COMP_WORDS[at]##*/} "* && ${COMP_WORDS[at - 1]} != --tool ]]; then
            if declare -F _command_offset >/dev/null; then
                _command_offset "$at"
            fi
            return
        fi
    done
    _vramguard "$@"
}
complete -F _vramguard_or_tool -o bashdefault -o default vramguard
