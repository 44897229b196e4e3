#include "src/mesh/words.hpp"

namespace regroup {

std::vector<std::string> axis_words(std::string_view text) {
  constexpr std::string_view separators = "-, \t\r\n";
  std::vector<std::string> words;
  for (std::size_t begin = text.find_first_not_of(separators); begin != std::string_view::npos;) {
    const std::size_t end = text.find_first_of(separators, begin);
    for (char& c : words.emplace_back(text.substr(begin, end - begin))) {
      if (c >= 'A' && c <= 'Z') c = static_cast<char>(c - 'A' + 'a');
    }
    begin = text.find_first_not_of(separators, end);
  }
  return words;
}

std::string join_axes(const std::vector<std::string>& words) {
  std::string text;
  for (const std::string& word : words) {
    if (!text.empty()) text += '-';
    text += word;
  }
  return text;
}

}  // namespace regroup
