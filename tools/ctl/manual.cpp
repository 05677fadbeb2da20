#include "tools/ctl/manual.hpp"

#include <set>

#include "support/format.hpp"

namespace cuev::ctl {
namespace {

std::vector<const CLI::Option*> visible_options(const CLI::App& command) {
  return command.get_options([](const CLI::Option* option) { return !option->get_group().empty(); });
}

std::vector<const CLI::App*> commands_of(const CLI::App& app) {
  return app.get_subcommands([](const CLI::App*) { return true; });
}

bool takes_a_value(const CLI::Option& option) { return option.get_items_expected_min() > 0; }

// One line, which cannot be taken for a request.
std::string roff(const std::string& text) {
  std::string line = "\\&";
  for (const char letter : text)
    line += letter == '-' ? "\\-" : letter == '\\' ? "\\e" : std::string(1, letter == '\n' ? ' ' : letter);
  return line + '\n';
}

// It leaves out those that `common` has with the same words.
std::string roff_options(const CLI::App& command, const CLI::App* common = nullptr) {
  std::string text;
  for (const CLI::Option* option : visible_options(command)) {
    const CLI::Option* shared = common != nullptr ? common->get_option_no_throw(option->get_name()) : nullptr;
    if (shared != nullptr && shared->get_description() == option->get_description()) continue;
    std::string term = option->get_name(option->get_positional(), !option->get_positional());
    if (!option->get_positional() && takes_a_value(*option)) term += ' ' + option->get_type_name();
    text += ".TP\n.B " + roff(term) + roff(option->get_description());
  }
  return text;
}

std::string option_words(const CLI::App& command, std::set<std::string>& with_values) {
  std::string words;
  for (const CLI::Option* option : visible_options(command)) {
    if (option->get_positional()) continue;
    words += option->get_name() + ' ';
    if (!takes_a_value(*option)) continue;
    with_values.insert(option->get_name());
    for (const std::string& letter : option->get_snames()) with_values.insert('-' + letter);
  }
  return words;
}

constexpr const char* kCompletion =
    R"sh([[ -z ${{ZSH_VERSION:-}} ]] || {{ autoload -U bashcompinit && bashcompinit; }}

_cuevctl() {{
  local word command='' choices='{0}' is_value='' typed=${{COMP_WORDS[COMP_CWORD]}}
  for word in "${{COMP_WORDS[@]:1:$((COMP_CWORD - 1))}}"; do
    if [[ -n $is_value ]]; then
      [[ $word == = ]] || is_value=''
      continue
    fi
    case $word in
      --) return 0 ;;
      {1}) is_value=yes ;;
      -*) ;;
      *)
        [[ $command != run ]] || return 0
        command=${{command:-$word}}
        ;;
    esac
  done
  [[ -z $is_value ]] || return 0
  if [[ $typed == -* ]]; then
    case $command in
{2}    esac
  elif [[ -n $command ]]; then
    return 0
  fi
  COMPREPLY=($(compgen -W "$choices" -- "$typed"))
}}
complete -o default -F _cuevctl cuevctl
)sh";

}  // namespace

std::string manual_page(const CLI::App& app) {
  std::string page = ".TH CUEVCTL 1 \"\" \"cuev " CUEV_VERSION
                     "\"\n.SH NAME\ncuevctl \\- inspect and run the jobs that use cuev\n"
                     ".SH SYNOPSIS\n.B cuevctl\n.I command\n.RI [ options ]\n.SH DESCRIPTION\n" +
                     roff(app.get_description()) + ".SH OPTIONS\n" + roff_options(app) + ".SH COMMANDS\n";
  for (const CLI::App* command : commands_of(app)) {
    page += ".SS " + roff(command->get_name()) + roff(command->get_description() + '.');
    if (command->get_footer() != app.get_footer()) page += roff(command->get_footer());
    page += roff_options(*command, &app);
  }
  return page + ".SH EXIT STATUS\n" + roff(app.get_footer());
}

std::string completion_script(const CLI::App& app) {
  std::set<std::string> with_values;
  std::string names;
  std::string cases = support::format("      '') choices='{}' ;;\n", option_words(app, with_values));
  for (const CLI::App* command : commands_of(app)) {
    names += command->get_name() + ' ';
    cases += support::format("      {}) choices='{}' ;;\n", command->get_name(),
                             option_words(*command, with_values));
  }
  std::string pattern;
  for (const std::string& option : with_values) pattern += (pattern.empty() ? "" : " | ") + option;
  return support::format(kCompletion, names, pattern, cases);
}

}  // namespace cuev::ctl
