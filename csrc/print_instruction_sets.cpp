// CMakeLists.txt runs this, and reads its output as a list.
#include <cstdio>

#include "processor.h"

int main() {
  for (const char* name : fewbits::instruction_sets()) std::printf("%s;", name);
}
