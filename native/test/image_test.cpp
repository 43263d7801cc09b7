#include <fstream>

#include "cache_rig.h"
#include "mtmd-helper.h"

namespace llamaloop::test {
namespace {

std::shared_ptr<const Image> fixture(const std::string& name) {
  std::ifstream file(IMAGES_DIR "/" + name, std::ios::binary);
  Image image{{std::istreambuf_iterator<char>(file), {}}, {}};
  std::mt19937 random(std::hash<std::string>()(name));
  for (int i = 0; i < 8; i++) image.hash.push_back(random());
  return std::make_shared<const Image>(std::move(image));
}

struct Kind {
  std::string model, projector;
};

class EveryKindOfImage : public testing::TestWithParam<Kind> {
 protected:
  EveryKindOfImage() {
    std::filesystem::create_directories(files.path);
    write_tiny_model(projector_path, "clip_" + GetParam().projector);
  }

  std::unique_ptr<Rig> rig_with(const Levers& levers, int context = 4096) {
    return std::make_unique<Rig>(levers, GetParam().model, context, "", projector_path);
  }

  static void add_image(Request& request, Rig& rig, const std::string& name) {
    request.images.push_back({request.prompt.size(), fixture(name)});
    request.prompt = request.prompt + rig.projector->lay_out(*request.images.back().image);
  }

  // Each message is a chunk.
  void add_text(Request& request, size_t length) {
    request.prompt = request.prompt + random_text(random, length);
    request.chunks.push_back({request.prompt.size() - 2, false});
  }

  std::mt19937 random{1};
  ScratchFolder files;
  const std::string projector_path = files.path + "/mmproj.gguf";
};

TEST_P(EveryKindOfImage, IsReadAsLlamaCppsOwnHelperReadsIt) {
  const auto rig = rig_with(kAllLevers), other = rig_with(kNoLevers);
  Request request = Rig::request({'A', 'B'}, 1);
  add_image(request, *rig, "red.png");
  request.prompt.push_back('C');
  const Logprobs ours = rig->run(request).logprobs.at(0);

  mtmd_context_params params = mtmd_context_params_default();
  params.device = kernels::projector_device();
  params.use_gpu = params.device != nullptr;
  params.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_ENABLED;
  params.warmup = false;
  const mtmd::context_ptr context(
      mtmd_init_from_file(projector_path.c_str(), other->model.weights(), params));
  const Bitmap pixels = decode_image(request.images[0].image->file);
  const mtmd::bitmap_ptr bitmap(mtmd_bitmap_init(pixels.width, pixels.height, pixels.rgb.data()));
  const mtmd::input_chunks_ptr chunks(mtmd_input_chunks_init());
  const std::string text = std::string("AB") + mtmd_default_marker() + "C";
  const mtmd_input_text input{text.c_str(), text.size(), false, true};
  const mtmd_bitmap* bitmaps[] = {bitmap.get()};
  ASSERT_EQ(mtmd_tokenize(context.get(), chunks.get(), &input, bitmaps, 1), 0);
  llama_pos end;
  ASSERT_EQ(
      mtmd_helper_eval_chunks(context.get(), other->model.context(), chunks.get(), 0, 0, 512, true, &end), 0);
  const float* logits = llama_get_logits_ith(other->model.context(), -1);
  EXPECT_EQ(size_t(end), position_at(request.prompt, request.prompt.size()));
  for (const ScoredToken& top : ours.top)
    EXPECT_NEAR(top.score, logits[top.token] - log_normalizer(logits, other->vocabulary.size()), 0.02);
}

TEST_P(EveryKindOfImage, IsCachedByItsHash) {
  const auto rig = rig_with(kAllLevers), plain = rig_with(kNoLevers);
  Request first = Rig::request(random_text(random, 40), 4), other = first;
  add_image(first, *rig, "red.png");
  add_text(first, 9);
  add_image(other, *rig, "blue.png");
  add_text(other, 9);
  Request second = first;
  second.prompt = first.prompt + rig->run(first).tokens;
  add_text(second, 9);
  // Encoding it again would fail.
  second.images[0].image = std::make_shared<const Image>();
  const Update reply = rig->run(second);
  second.images = first.images;
  expect_same_reply(reply, plain->run(second));
  EXPECT_GE(reply.tally.cached, first.prompt.size());

  const Update stranger = rig->run(other);
  expect_same_reply(stranger, plain->run(other));
  EXPECT_LE(
      stranger.tally.cached,
      size_t(std::find_if(other.prompt.begin(), other.prompt.end(), is_image_cell) - other.prompt.begin()));
}

// Images lie across blocks, the pool is too small, and requests are cancelled inside them.
TEST_P(EveryKindOfImage, SurvivesARandomLoad) {
  const auto plain = rig_with(kNoLevers);
  std::vector<Request> histories{Rig::request({}, 4)};
  size_t cached = 0;
  for (const size_t ram_bytes : {1 << 30, 1 << 20}) {
    const auto rig =
        rig_with({Reuse::kShared, true, true, ram_bytes, {files.path + "/blocks", 1 << 30, true, {}}}, 1600);
    std::vector<Request> requests;
    while (requests.size() < 30) {
      if (rig->stepper.load().waiting == 0 && random() % 6 == 0) {
        Request request = histories[random() % histories.size()];
        add_text(request, 3 + random() % 150);
        if (random() % 2)
          add_image(request, *rig, std::array{"red.png", "blue.png", "small.png"}[random() % 3]);
        add_text(request, 3 + random() % 20);
        if (request.prompt.size() > 1500) continue;
        histories.push_back(requests.emplace_back(request));
        rig->submit(request);
      }
      if (random() % 40 == 0) rig->stepper.cancel(rig->last_id - random() % 3);
      rig->step();
      ASSERT_FALSE(HasFailure());
    }
    rig->drain();
    for (RequestId id = 1; id <= requests.size(); id++) {
      ASSERT_TRUE(rig->replies[id].finish) << "request " << id << " was lost";
      expect_same_reply(rig->replies[id], plain->run(requests[id - 1]));
      cached += rig->replies[id].tally.cached;
    }
  }
  EXPECT_GT(cached, 2000u);
}

TEST_P(EveryKindOfImage, FailsAloneIfItIsNotTheImageOfItsCells) {
  const auto rig = rig_with(kAllLevers);
  Request request = Rig::request({'A'}, 2);
  add_image(request, *rig, "red.png");
  request.prompt.push_back('B');
  request.images[0].image = fixture("vast.png");
  const RequestId id = rig->submit(request);
  EXPECT_EQ(rig->run(Rig::request({'h', 'i'}, 4)).tokens.size(), 4u);
  EXPECT_EQ(rig->replies[id].finish, Finish::kError);
}

INSTANTIATE_TEST_SUITE_P(, EveryKindOfImage,
                         testing::Values(Kind{"gemma3", "gemma3"}, Kind{"llama", "qwen2vl_merger"},
                                         Kind{"qwen35_head", "qwen2vl_merger"}),
                         [](const auto& info) { return info.param.model; });

}  // namespace
}  // namespace llamaloop::test
