# Reads a crate's rustdoc JSON, and prints a line for each public name and for the type of each
# public function, field, constant and alias.
#
# A line stays the same when a file moves or a parameter is renamed: an item is listed under the
# path by which users reach it, and a type in a signature under its bare name.

.index as $index | .paths as $paths
| def item: $index[tostring] // empty;
  def is_shown: .attrs | tostring | contains("doc(hidden)") | not;
  def is_public: .visibility == "public" and is_shown;

  # Derive macros also implement traits that are hidden or unstable, which users cannot rely on.
  def is_usable_trait:
    if $paths[tostring].crate_id == 0 then any(item; is_public)
    else $paths[tostring].path[-1] | test("^((Has|Project)?Field|HasTag|StructuralPartialEq|TrivialClone)$") | not end;

  # A type or a signature as text. $self is what `Self` stands for.
  def text($self):
    def joined: map(text($self) | select(. != "")) | join(", ");
    if type == "array" then joined
    elif type != "object" then . // "" | tostring
    elif .generic == "Self" then $self
    elif has("path") and has("id") then
      ($paths[.id | tostring].path[-1] // .path) + (.args | text($self) | if . == "" then . else "<\(.)>" end)
    elif has("is_c_variadic") then "(\(.inputs | map(.[1]) | joined)) -> \(.output | text($self))"
    elif has("borrowed_ref") then .borrowed_ref
      | "&\(if .lifetime == "'static" then "'static " else "" end)\(if .is_mutable then "mut " else "" end)\(.type | text($self))"
    elif has("tuple") then "(\(.tuple | joined))"
    elif has("slice") or has("array") then "[\([.[]] | joined)]"
    elif has("impl_trait") then "impl \(.impl_trait | joined)"
    elif has("lifetime") and length == 1 then .lifetime | if . == "'static" then . else "'_" end
    else [to_entries[] | if .value == true then .key else .value end | select(. != "none")] | joined
    end;

  # The bounds on named type parameters. Those of `impl Trait` show in the signature itself.
  def bounds($self):
    [(.params[] | select(.kind.type.is_synthetic == false) | [.name, .kind.type.bounds]), .where_predicates]
    | text($self) | if . == "" then . else " where \(.)" end;

  # A bound on one of the crate's traits is met by all that the trait's blanket implementation
  # covers. So a function with that bound also has the signature that names the latter's bound.
  [$index[] | .inner.impl | objects | select(.for.generic and .blanket_impl == null and .trait)
    | select(.trait.id | item | is_public) | .generics.params[0].kind.type.bounds as $bounds
    | {trait: (.trait | text("")), bound: ($bounds | map(select(.trait_bound.modifier != "maybe")) | text(""))}
  ] as $blankets
  | def and_narrower: ., ($blankets[] as {$trait, $bound} | gsub("\\b\($trait)\\b"; $bound));

  def lines($path; $self):
    (.inner | to_entries[0]) as {key: $kind, value: $inner}
    | def children: item | lines("\($path)::\(.name)"; $self);
      $path, (
        if $kind == "module" then
          $inner.items[] | item | select(is_public)
          | (.inner.use.name // .name // empty) as $name
          | if .inner.use.is_glob then (.inner.use.id | item | lines($path; $self)) // "\($path)::* from \($name)"
            elif .inner.use then (.inner.use.id | item | lines("\($path)::\($name)"; .name)) // "\($path)::\($name)"
            else lines("\($path)::\($name)"; $name) end
        elif $kind == "function" then
          "\($path)\($inner.sig | text($self))\($inner.generics | bounds($self) | and_narrower)\(if $inner.header.is_async then ", async" else "" end)"
        elif $kind == "struct_field" then "\($path): \($inner | text($self))"
        elif $kind == "variant" then $inner.kind | objects | (.tuple // .struct.fields)[] | children
        elif $kind == "trait" then $inner.items[] | children
        elif $kind == "struct" or $kind == "enum" then
          ($inner.variants[]? | children),
          ($inner.kind | objects | (.tuple // .plain.fields)[] | select(item | is_public) | children),
          ($inner.impls[] | item | .inner.impl | select(.blanket_impl == null and (.is_synthetic | not))
            | (.for | text($self)) as $type
            | if .trait == null then .items[] | item | select(is_public) | lines("\($path)::\(.name)"; $type)
              else
                select(.trait.id | is_usable_trait)
                | "\($path): impl \(.trait | text($type)) for \($type)" as $impl
                | $impl, (.items[] | item | select(.inner.assoc_type and is_shown) | lines("\($impl), \(.name)"; $type))
              end)
        else "\($path): \($inner.type | text($self))" end
      );

  .root | item | lines(.name; "Self")
