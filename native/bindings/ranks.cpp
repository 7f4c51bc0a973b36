// Bindings for tensor parallelism: the channel, its ops, and requests that can be sent.
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/tuple.h>

#include "bindings/keep_alive.h"
#include "ops/all_gather.h"

namespace nspeed::bindings {
namespace {

// All but the rows of floats. A field that is added to Request does not compile until it is named here.
template <class R>
auto plain_fields(R& request) {
  auto& [tokens, past, final_length, outputs, block_table, embeddings, window_block_table, state, snapshots,
         source_block_table, source_length, firsts, stops, axes, coordinates, spans, extras, pool_start] = request;
  return std::tie(tokens, past, final_length, outputs, block_table, window_block_table, state, snapshots,
                  source_block_table, source_length, firsts, stops, axes, coordinates, spans, pool_start);
}

auto plain_values(const Request& request) {
  return std::apply([](const auto&... fields) { return std::make_tuple(fields...); }, plain_fields(request));
}

using PlainValues = decltype(plain_values(Request()));
using SentMatrix = nb::ndarray<nb::numpy, const float, nb::ndim<2>>;

void make_requests_picklable(nb::class_<HeldRequest> request) {
  request.def("__getstate__", [](const HeldRequest& self) {
    const auto sent = [&](const std::optional<ConstMatrix>& given) -> std::optional<SentMatrix> {
      if (!given) return {};
      return SentMatrix(given->data(), {given->shape(0), given->shape(1)}, nb::find(&self));
    };
    return nb::make_tuple(plain_values(self.request), sent(self.embeddings), sent(self.extras));
  });
  using State = std::tuple<PlainValues, std::optional<ConstMatrix>, std::optional<ConstMatrix>>;
  request.def("__setstate__", [](HeldRequest* self, const State& state) {
    const auto& [values, embeddings, extras] = state;
    Request received = {};
    plain_fields(received) = values;
    received.embeddings = given_rows(embeddings, received.tokens.size(), "the embeddings do not fit the tokens");
    received.extras = given_rows(extras, received.tokens.size(), "the extras do not fit the tokens");
    new (self) HeldRequest{std::move(received), embeddings, extras};
  });
}

}  // namespace

void bind_ranks(nb::module_& m, nb::class_<Program>& program) {
  make_requests_picklable(nb::borrow<nb::class_<HeldRequest>>(nb::type<HeldRequest>()));
  nb::class_<Channel>(m, "Channel")
      .def("__init__",
           [](Channel* self, uintptr_t iallgatherv, uintptr_t test, uintptr_t comm, uintptr_t float_type,
              int handle_bytes, int rank,
              int ranks) { new (self) Channel({iallgatherv, test, comm, float_type, handle_bytes, rank, ranks}); })
      .def("vote", &Channel::vote, Unlocked())
      .def_prop_ro("vetoed", &Channel::vetoed)
      .def_prop_ro("bytes_sent", &Channel::bytes_sent);
  nb::class_<Division>(m, "Division").def(nb::init<std::shared_ptr<Channel>, std::vector<int>>());

  program.def("vote", [](Program& self, std::shared_ptr<Channel> channel) {
    self.executor.add(make_vote(std::move(channel)), false);
  });
  program.def("gather", [](Program& self, View x, const Division& division, View out, bool selected) {
    self.executor.add(make_gather(x, division, out), selected);
  });
  program.def("split_embed", [](Program& self, const HeldWeight& table, std::shared_ptr<Channel> channel,
                                std::vector<int> borders, View out, float factor, bool ids_only) {
    self.executor.add(make_split_embed(table.weight, std::move(channel), std::move(borders), out, factor, ids_only),
                      false);
    self.data.push_back(table.data);
  });
}

}  // namespace nspeed::bindings
