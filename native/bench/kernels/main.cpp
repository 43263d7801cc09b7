#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <fstream>
#include <functional>
#include <iterator>
#include <map>
#include <stdexcept>
#include <thread>

#include "kernels.h"
#include "lazy_buffer.h"
#include "machine.h"
#include "random_model.h"
#include "runner.h"

namespace llamaloop::kernels {
namespace {

constexpr const char* kUsage =
    R"(usage: kernel-bench COMMAND [--threads N] [--rounds N] [--only stock|kernels]

  limits                          the int8 peak and the memory bandwidth
  shape TYPE FILE                 write Qwen2.5-1.5B's shape with random weights;
                                  TYPE is q4_k_m, q5_k_m, q4_0, q5_0 or q8_0
  speed FILE TOKENS[@DEPTH]...    tokens a second, load time and peak resident size
  perplexity FILE TEXT WINDOWS    over that many windows of 512 tokens
  divergence FILE TEXT DEPTH      KL from stock's predictions, over 512 tokens that deep)";

constexpr ModelShape kQwenShape{28, 1536, 8960, 12, 2, 151936};

using Figures = std::vector<double>;

struct Arguments {
  std::vector<std::string> words;
  int threads = std::thread::hardware_concurrency();
  int rounds = 3;
  std::string only;
};

Arguments parse(int count, char** values) {
  Arguments arguments;
  for (int i = 1; i < count; ++i) {
    const std::string word = values[i];
    const bool has_value = i + 1 < count;
    if (word == "--threads" && has_value) {
      arguments.threads = std::max(1, std::stoi(values[++i]));
    } else if (word == "--rounds" && has_value) {
      arguments.rounds = std::max(1, std::stoi(values[++i]));
    } else if (word == "--only" && has_value) {
      arguments.only = values[++i];
    } else {
      arguments.words.push_back(word);
    }
  }
  return arguments;
}

// Kernels are installed for a whole process, so each run gets its own.
Figures in_child(bool with_kernels, const std::function<Figures()>& measure) {
  int ends[2];
  if (pipe(ends) != 0) throw std::runtime_error("cannot open a pipe");
  std::fflush(stdout);
  const pid_t child = fork();
  if (child == 0) {
    llama_log_set([](ggml_log_level, const char*, void*) {}, nullptr);
    ggml_backend_load_all_from_path(LLAMALOOP_RUNTIME_DIR);
    if (with_kernels) map_cpu_buffers_lazily(), install(/*gpus_unused=*/true);
    const Figures figures = measure();
    FILE* out = fdopen(ends[1], "w");
    std::fwrite(figures.data(), sizeof(double), figures.size(), out);
    _exit(std::fclose(out));
  }
  close(ends[1]);
  Figures figures;
  FILE* in = fdopen(ends[0], "r");
  for (double figure; std::fread(&figure, sizeof figure, 1, in) == 1;) figures.push_back(figure);
  std::fclose(in);
  int status = 0;
  waitpid(child, &status, 0);
  if (status != 0 || figures.empty()) throw std::runtime_error("a run failed");
  return figures;
}

// Alternates stock and kernels, and prints each figure's median and range.
void compare(const Arguments& arguments, const std::vector<std::string>& labels,
             const std::function<Figures()>& measure) {
  std::vector<std::map<std::string, Figures>> samples(labels.size());
  for (int round = 0; round < arguments.rounds; ++round) {
    for (const std::string side : {"stock", "kernels"}) {
      if (!arguments.only.empty() && arguments.only != side) continue;
      const Figures figures = in_child(side == "kernels", measure);
      for (size_t i = 0; i < labels.size(); ++i) samples[i][side].push_back(figures[i]);
    }
  }
  for (size_t i = 0; i < labels.size(); ++i) {
    std::printf("%-14s", labels[i].c_str());
    Figures medians;
    for (auto& [side, values] : samples[i]) {
      std::sort(values.begin(), values.end());
      medians.push_back((values[values.size() / 2] + values[(values.size() - 1) / 2]) / 2);
      std::printf("  %s %8.5g (%.4g to %.4g)", side.c_str(), medians.back(), values.front(), values.back());
    }
    if (medians.size() == 2) std::printf("  ratio %.4f", medians[0] / medians[1]);
    std::printf("\n");
  }
}

void speed(const Arguments& arguments) {
  std::vector<std::string> labels(arguments.words.begin() + 2, arguments.words.end());
  std::vector<std::pair<int, int>> works;
  int cells = 512;
  for (const std::string& label : labels) {
    auto& [tokens, depth] = works.emplace_back();
    if (std::sscanf(label.c_str(), "%d@%d", &tokens, &depth) < 1 || tokens < 1 || depth < 0) {
      throw std::runtime_error(kUsage);
    }
    cells = std::max(cells, tokens + depth);
  }
  labels.insert(labels.end(), {"load, s", "resident, MiB"});
  compare(arguments, labels, [&] {
    Runner runner(arguments.words[1], arguments.threads, cells);
    Figures figures;
    for (const auto& [tokens, depth] : works) figures.push_back(runner.tokens_per_second(tokens, depth));
    rusage usage;
    getrusage(RUSAGE_SELF, &usage);
    figures.insert(figures.end(), {runner.load_seconds(), usage.ru_maxrss / 1024.0});
    return figures;
  });
}

std::string read_text(const std::string& path) {
  std::ifstream file(path);
  if (!file) throw std::runtime_error("cannot read " + path);
  return {std::istreambuf_iterator<char>(file), {}};
}

void divergence(const Arguments& arguments) {
  const std::string text = read_text(arguments.words[2]);
  const int depth = std::stoi(arguments.words[3]);
  const auto predict = [&] {
    return Runner(arguments.words[1], arguments.threads, depth + 512).log_probabilities(text, depth);
  };
  const Figures stock = in_child(false, predict), ours = in_child(true, predict);
  double sum = 0;
  for (size_t i = 0; i < stock.size(); ++i) sum += std::exp(stock[i]) * (stock[i] - ours.at(i));
  std::printf("KL divergence: %.5f\n", sum / 512);
}

void perplexity(Arguments arguments) {
  const std::string text = read_text(arguments.words[2]);
  arguments.rounds = 1;
  compare(arguments, {"perplexity"}, [&] {
    return Figures{
        Runner(arguments.words[1], arguments.threads, 512).perplexity(text, std::stoi(arguments.words[3]))};
  });
}

TypeMix mix_named(const std::string& name) {
  for (const TypeMix& mix : kTypeMixes) {
    if (name == mix.name) return mix;
  }
  throw std::runtime_error(kUsage);
}

void run(const Arguments& arguments) {
  const std::vector<std::string>& words = arguments.words;
  const std::string command = words.empty() ? "" : words[0];
  if (command == "limits") {
    std::printf("int8 peak: %.0f GOP/s\n", int8_peak(arguments.threads));
    std::printf("memory: %.1f GB/s\n", memory_bandwidth(arguments.threads));
  } else if (command == "shape" && words.size() == 3) {
    write_random_model(words[2], kQwenShape, mix_named(words[1]));
  } else if (command == "speed" && words.size() >= 3) {
    speed(arguments);
  } else if (command == "perplexity" && words.size() == 4) {
    perplexity(arguments);
  } else if (command == "divergence" && words.size() == 4) {
    divergence(arguments);
  } else {
    throw std::runtime_error(kUsage);
  }
}

}  // namespace
}  // namespace llamaloop::kernels

int main(int count, char** values) try {
  llamaloop::kernels::run(llamaloop::kernels::parse(count, values));
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
