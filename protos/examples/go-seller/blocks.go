package main

import (
	"crypto/hmac"
	"crypto/sha256"
	"fmt"
	"math"
	"sort"
	"time"

	"google.golang.org/protobuf/proto"

	pb "peermarket.example/seller/gen/peer/v1"
)

const (
	chunkRows = 4_096 // 9 bytes each; with maxRows, within the limit on chunks
	saltBytes = 16

	usualBlocks, fewestBlockRows, mostBlockRows = 64, 16, 32_768
)

func split(places []int, size int) (parts [][]int) {
	for ; len(places) > size; places = places[size:] {
		parts = append(parts, places[:size])
	}
	return append(parts, places)
}

func (m *market) plain(rung int, places []int) *pb.Chunk {
	times, codes := make([]int64, len(places)), make([]byte, len(places))
	for i, place := range places {
		times[i], codes[i] = m.draw.Times[place], m.draw.Codes[rung][place]
	}
	return &pb.Chunk{Kind: &pb.Chunk_Columns{Columns: &pb.ColumnChunk{Cells: cells(times, codes)}}}
}

// sealed takes its salt from the seller's key and the block itself. So none has to be stored, and
// a salt that has been revealed fits no other content.
func (m *market) sealed(learner string, rung int, places []int) *pb.Chunk {
	block, secret := marshal(m.plain(rung, places)), hmac.New(sha256.New, m.self.Key.Seed())
	fmt.Fprintf(secret, "salt %s %d %s", learner, rung, block)
	return &pb.Chunk{Block: block, Salt: secret.Sum(nil)[:saltBytes]}
}

// commit relies on a draw's times rising, which they do, since it is made once from sorted rows.
func (m *market) commit(learner string, offer *pb.PriceOffer) *pb.Commitment {
	commitment, times := &pb.Commitment{Listing: m.listing, Offer: offer}, m.draw.Times
	size := math.Min(math.Max(math.Ceil(float64(offer.Rows)/usualBlocks), fewestBlockRows), mostBlockRows)
	var previous *pb.Block
	for _, places := range split(placesIn(times, offer.Scope), int(size)) {
		chunk := m.sealed(learner, rungOf(offer.Epsilon), places)
		block := &pb.Block{
			Start:  times[places[0]],
			End:    times[places[len(places)-1]] + 1,
			Rows:   uint64(len(places)),
			Digest: digest(prefixed(string(chunk.Salt), chunk.Block)),
		}
		if previous != nil {
			previous.End = block.Start // neighbours then make one range of a scope
		}
		commitment.Blocks, previous = append(commitment.Blocks, block), block
	}
	return commitment
}

// due gives the committed blocks that a contract covers, and false if it splits one.
func due(commitment *pb.Commitment, contract *pb.Contract) (blocks []*pb.Block, whole bool) {
	own, all := scopeOf(contract.Offer).Edges, scopeOf(commitment.Offer).Edges
	for _, block := range commitment.Blocks {
		span := []int64{block.Start, block.End}
		has := func(wanted bool) bool {
			return anyKey(func(key int64) bool {
				return covers(span, key) && covers(all, key) && covers(own, key) == wanted
			}, span, own, all)
		}
		if has(true) {
			if has(false) {
				return nil, false
			}
			blocks = append(blocks, block)
		}
	}
	return blocks, true
}

// checkCommitment makes sure that a contract binds this seller only to what it signed for that offer.
func (m *market) checkCommitment(learner string, contract *pb.Contract, whole *pb.PriceOffer) error {
	if contract.Firm && (contract.Commitment == nil || rungOf(contract.Offer.Epsilon) != rungOf(whole.Epsilon)) {
		return errMalformed
	}
	if contract.Commitment == nil {
		return nil
	}
	commitment := &pb.Commitment{}
	if err := verify(contract.Commitment, m.card, learner, time.Now(), &pb.Header{}, commitment); err != nil && err != errStale {
		return err
	}
	if !proto.Equal(commitment.Offer, whole) {
		return errMalformed
	}
	if _, ok := due(commitment, contract); !ok {
		return errMalformed
	}
	return nil
}

// delivery gives the places in each of a deal's chunks, and how to make a chunk of them.
func (m *market) delivery(learner string, contract *pb.Contract) ([][]int, func([]int) *pb.Chunk) {
	times, rung := m.draw.Times, rungOf(contract.Offer.Epsilon)
	places := placesIn(times, scopeOf(contract.Offer))
	plain := func(part []int) *pb.Chunk { return m.plain(rung, part) }
	if contract.Commitment == nil {
		return split(places, chunkRows), plain
	}
	commitment := reread(contract.Commitment.Body, &pb.Commitment{})
	blocks, _ := due(commitment, contract)
	var parts [][]int
	for _, block := range blocks {
		end := sort.Search(len(places), func(i int) bool { return times[places[i]] >= block.End })
		parts, places = append(parts, places[:end]), places[end:]
	}
	if rung < rungOf(commitment.Offer.Epsilon) {
		return parts, plain
	}
	return parts, func(part []int) *pb.Chunk { return m.sealed(learner, rung, part) }
}
