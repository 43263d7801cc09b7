// Usage: tiny-model FILE ARCHITECTURE [MARKER...]. The JavaScript tests get their small models here.

#include "tiny_model.h"

int main(int argc, char** argv) {
  if (argc < 3) return 2;
  llamaloop::test::write_tiny_model(argv[1], argv[2], {argv + 3, argv + argc});
}
