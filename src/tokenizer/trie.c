/* Builds a trie from sorted keys, depth first, so that a key's last nodes lie close together. */
#include "tokenizer/trie.h"

#include <stdlib.h>

/* A node whose children are still to be made, from the keys [first, end) that pass through it. */
typedef struct {
    uint32_t node;
    size_t depth, first, end;
} Pending;

static int compare_keys(const void *left, const void *right) {
    const NppTrieKey *a = left;
    const NppTrieKey *b = right;
    int order = memcmp(a->text.bytes, b->text.bytes,
                       a->text.size < b->text.size ? a->text.size : b->text.size);
    if (order != 0) {
        return order;
    }
    if (a->text.size != b->text.size) {
        return a->text.size < b->text.size ? -1 : 1;
    }
    return (a->value > b->value) - (a->value < b->value);
}

static bool add_node(NppTrie *trie, char label, NppError *error) {
    NppTrieNode node = {0, 0, -1};
    return (trie->labels.size < UINT32_MAX || npp_fail(error, "the tokens take more than 4 GiB")) &&
           npp_growable_append(&trie->nodes, &node, sizeof node, error) &&
           npp_growable_append(&trie->labels, &label, 1, error);
}

static bool expand(NppTrie *trie, const NppTrieKey *keys, Pending parent, NppGrowable *stack,
                   NppError *error) {
    NppTrieNode node = {(uint32_t)trie->labels.size, 0, -1};
    size_t next = parent.first;
    for (; next < parent.end && keys[next].text.size == parent.depth; next++) {
        node.value = keys[next].value;
    }
    while (next < parent.end) {
        char label = keys[next].text.bytes[parent.depth];
        Pending child = {node.first_child + node.child_count++, parent.depth + 1, next, 0};
        while (next < parent.end && keys[next].text.bytes[parent.depth] == label) {
            next++;
        }
        child.end = next;
        if (!add_node(trie, label, error) ||
            !npp_growable_append(stack, &child, sizeof child, error)) {
            return false;
        }
        if (parent.node == NPP_TRIE_ROOT) {
            trie->from_root[(unsigned char)label] = child.node;
        }
    }
    ((NppTrieNode *)trie->nodes.data)[parent.node] = node;
    return true;
}

bool npp_trie_build(NppTrie *trie, NppGrowable *keys, NppError *error) {
    size_t count = keys->size / sizeof(NppTrieKey);
    if (count > 0) {
        qsort(keys->data, count, sizeof(NppTrieKey), compare_keys);
    }
    NppGrowable stack = {0};
    Pending pending = {NPP_TRIE_ROOT, 0, 0, count};
    bool ok = npp_growable_append(&stack, &pending, sizeof pending, error);
    for (int node = 0; ok && node <= NPP_TRIE_ROOT; node++) {
        ok = add_node(trie, 0, error);
    }
    while (ok && stack.size > 0) {
        stack.size -= sizeof pending;
        memcpy(&pending, (char *)stack.data + stack.size, sizeof pending);
        ok = expand(trie, keys->data, pending, &stack, error);
    }
    npp_growable_free(&stack);
    if (!ok) {
        npp_trie_free(trie);
    }
    return ok;
}

void npp_trie_free(NppTrie *trie) {
    npp_growable_free(&trie->nodes);
    npp_growable_free(&trie->labels);
    *trie = (NppTrie){0};
}
