# For ~/.zshrc: eval "$(vramguard init zsh)"

# An alias or function of your own stays as it is.
typeset -ga _vramguard_tools=(@TOOLS@)
() {
    local tool
    for tool in "${_vramguard_tools[@]}"; do
        (( ${+aliases[$tool]} || ${+functions[$tool]} )) || alias "$tool"=@PROGRAM@" $tool"
    done
}

# Zsh completes what an alias expands to, so the words after a tool's name go back to the tool's own completion.
_vramguard_or_tool() {
    local at
    for (( at = 2; at < CURRENT; at++ )); do
        if (( ${_vramguard_tools[(Ie)${words[at]:t}]} )) && [[ ${words[at-1]} != --tool ]]; then
            shift $(( at - 1 )) words
            (( CURRENT -= at - 1 ))
            _normal
            return
        fi
    done
    _vramguard "$@"
}

_vramguard_register() {
    emulate -L zsh -o no_aliases
    (( ${+functions[compdef]} )) || return 0
    precmd_functions=("${(@)precmd_functions:#_vramguard_register}")
    # As text, so that it is parsed here, where the profile's options (such as rc_quotes) and aliases do not apply.
    local completions
    read -rd '' completions <<'END_OF_COMPLETIONS' || true
# @COMPLETIONS@
END_OF_COMPLETIONS
    eval "$completions"
    compdef _vramguard_or_tool vramguard
}

# The profile may run compinit only later, so the first prompt tries again.
precmd_functions+=(_vramguard_register)
_vramguard_register
