#include "support/format.hpp"

namespace cuev::support {

std::string vformat(fmt::string_view text, fmt::format_args values) { return fmt::vformat(text, values); }

}  // namespace cuev::support
