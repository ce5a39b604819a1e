#include "walk.h"

#include <algorithm>

namespace specphase {
namespace {

struct Node {
  size_t slot, row;  // The row is kNone unless its path ends here.
  std::vector<size_t> children;
};

// Merges the paths of a frozen request's rows. Node 0 stands for the frozen state.
std::vector<Node> tree_of(const Plan::Request& request, const RowMasks& row_masks) {
  std::vector<Node> nodes{{kNone, kNone, {}}};
  for (size_t row = request.first_row; row < request.first_row + request.rows; ++row) {
    const RowMask& mask = row_masks[row];
    size_t node = 0;
    for (size_t position = *request.frozen_at; position <= mask.position; ++position) {
      const size_t slot = position < mask.prefix ? position : mask.branch[position - mask.prefix];
      std::vector<size_t>& children = nodes[node].children;
      const auto known = std::find_if(children.begin(), children.end(),
                                      [&](size_t child) { return nodes[child].slot == slot; });
      if (known != children.end()) {
        node = *known;
      } else {
        node = children.emplace_back(nodes.size());
        nodes.push_back({slot, kNone, {}});
      }
    }
    nodes[node].row = row;
  }
  return nodes;
}

}  // namespace

Walk::Walk(size_t state_slot, const std::vector<size_t>& committed) : state_slot(state_slot) {
  for (const size_t column : committed) advance(true, column, kNone);
}

Walk::Walk(const Plan::Request& request, const RowMasks& row_masks, const StatePool::Slot& slot)
    : state_slot(request.state_slot), starts_empty(request.frozen_at.value_or(request.first_slot) == 0) {
  if (!starts_empty) {
    covered = slot.length;
    for (const size_t column : slot.committed) advance(true, column, kNone);
  }
  if (request.frozen_at) {
    branch(request, row_masks);
  } else {
    for (size_t row = request.first_row; row < request.first_row + request.rows; ++row)
      advance(false, row, row);
  }
}

void Walk::advance(bool is_kept, size_t input, size_t output) {
  steps.push_back({is_kept, input, output, last_advancing(), 0, 0});
  ++advancing;
}

void Walk::branch(const Plan::Request& request, const RowMasks& row_masks) {
  struct Visit {
    size_t node, previous, from;
    bool is_last_child;
  };
  const std::vector<Node> nodes = tree_of(request, row_masks);
  std::vector<Visit> waiting;
  const auto await_children = [&](const Node& parent, size_t step, size_t version) {
    for (size_t i = 0; i < parent.children.size(); ++i)
      waiting.push_back({parent.children[i], step, version, i == 0});
  };
  await_children(nodes[0], last_advancing(), 0);
  while (!waiting.empty()) {
    const Visit visit = waiting.back();
    waiting.pop_back();
    const Node& node = nodes[visit.node];
    // A last child takes its parent's version over, unless that is the frozen state.
    const size_t to = visit.is_last_child && visit.from > 0 ? visit.from : visit.from + 1;
    const bool is_kept = node.slot < request.first_slot, is_leaf = node.children.empty();
    const size_t input =
        is_kept ? node.slot - *request.frozen_at : request.first_row + node.slot - request.first_slot;
    steps.push_back({is_kept, input, node.row, visit.previous, visit.from, is_leaf ? kNone : to});
    if (!is_leaf) versions = std::max(versions, to + 1);
    await_children(node, steps.size() - 1, to);
  }
}

}  // namespace specphase
