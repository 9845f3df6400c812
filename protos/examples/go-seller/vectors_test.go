package main

import (
	"bytes"
	"crypto/ed25519"
	"math"
	"reflect"
	"testing"
	"time"

	"google.golang.org/protobuf/proto"

	pb "peermarket.example/seller/gen/peer/v1"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func readVectors(t *testing.T, name string, into any) {
	must(t, readJSON("../../vectors/"+name+".json", into))
}

func TestCards(t *testing.T) {
	var vectors struct {
		Cases []struct {
			Name  string
			Valid bool
			File  cardFile
		}
	}
	readVectors(t, "cards", &vectors)
	for _, c := range vectors.Cases {
		if _, err := verifyCard(c.File); (err == nil) != c.Valid {
			t.Errorf("%s: %v", c.Name, err)
		}
	}
}

func TestEnvelopes(t *testing.T) {
	var vectors struct {
		Sender    cardFile
		Seed      []byte `json:"sender_seed"`
		RequestID []byte `json:"request_id"`
		Recipient string
		Now       int64
		Offer     []byte
		Cases     []struct {
			Name, Reason string
			Signed       []byte
		}
	}
	readVectors(t, "envelopes", &vectors)
	sender, err := verifyCard(vectors.Sender)
	must(t, err)
	now := time.UnixMicro(vectors.Now)
	for _, c := range vectors.Cases {
		signed, reason := &pb.Signed{}, ""
		must(t, proto.Unmarshal(c.Signed, signed))
		if err := verify(signed, sender, vectors.Recipient, now, &pb.Header{}, &pb.PriceOffer{}); err != nil {
			reason = err.(*refusal).reason.String()
		}
		if reason != c.Reason {
			t.Errorf("%s: got %q, want %q", c.Name, reason, c.Reason)
		}
	}
	self, offer := &identity{Key: ed25519.NewKeyFromSeed(vectors.Seed), Card: vectors.Sender}, &pb.PriceOffer{}
	must(t, proto.Unmarshal(vectors.Offer, offer))
	if !bytes.Equal(marshal(self.sign(offer, vectors.Recipient, vectors.RequestID, nil, now)), vectors.Cases[0].Signed) {
		t.Error("signing does not give the plain envelope")
	}
}

func converted[T byte | int64 | float32](values []float64) (out []T) {
	for _, value := range values {
		out = append(out, T(value))
	}
	return out
}

// A column seller reads no arrays, so only the valid ones concern it.
func TestArrays(t *testing.T) {
	var vectors struct {
		Cases []struct {
			Name   string
			Shape  []uint32
			Values []float64
			Array  []byte
		}
	}
	readVectors(t, "arrays", &vectors)
	for _, c := range vectors.Cases {
		packed := map[string]*pb.Array{
			"UINT8":   pack(pb.ElementType_ELEMENT_TYPE_UINT8, converted[byte](c.Values), c.Shape...),
			"INT64":   pack(pb.ElementType_ELEMENT_TYPE_INT64, converted[int64](c.Values), c.Shape...),
			"FLOAT32": pack(pb.ElementType_ELEMENT_TYPE_FLOAT32, converted[float32](c.Values), c.Shape...),
			"FLOAT64": pack(pb.ElementType_ELEMENT_TYPE_FLOAT64, c.Values, c.Shape...),
		}
		if c.Values != nil && !bytes.Equal(marshal(packed[c.Name]), c.Array) {
			t.Errorf("%s is packed otherwise", c.Name)
		}
	}
}

func TestColumns(t *testing.T) {
	var vectors struct {
		Channels []struct {
			HistoryRows int `json:"history_rows"`
			Columns     int
			Levels      []int
			Keep        []float64
		}
		Previews []struct {
			Name, Shown  string
			Step, Stride int64
			HistoryRows  int64 `json:"history_rows"`
			FirstTime    int64 `json:"first_time"`
		}
	}
	readVectors(t, "columns", &vectors)
	for _, c := range vectors.Channels {
		for rung, found := range channels(c.HistoryRows, c.Columns) {
			if int(found.k) != c.Levels[rung] || found.keep > c.Keep[rung] || math.Abs(found.keep-c.Keep[rung]) > 1e-6 {
				t.Errorf("%d x %d, rung %d: %+v", c.HistoryRows, c.Columns, rung, found)
			}
		}
	}
	for _, c := range vectors.Previews {
		shown := previewRule(c.Step, c.HistoryRows)
		for i, mark := range c.Shown {
			if shown(c.FirstTime+int64(i)*c.Stride) != (mark == '1') {
				t.Errorf("%s: time %d", c.Name, i)
			}
		}
	}
}

func TestCounts(t *testing.T) {
	var vectors struct {
		Counts []struct {
			Name    string
			Keys    []int64
			Settled []struct {
				Epsilon   float64
				Published uint64
				Edges     []int64
			}
			Scope        *pb.Scope
			Rows         []uint64
			Epsilon, New float64
		}
	}
	readVectors(t, "scopes", &vectors)
	for _, c := range vectors.Counts {
		var paid []*pb.PriceOffer
		for _, d := range c.Settled {
			paid = append(paid, &pb.PriceOffer{Epsilon: d.Epsilon, Scope: &pb.Scope{Published: d.Published, Edges: d.Edges}})
		}
		rows := count(c.Keys, paid, c.Scope)
		if !reflect.DeepEqual(rows, c.Rows) || math.Abs(rise(rows, rungOf(c.Epsilon))-c.New) > 1e-6 {
			t.Errorf("%s: %v", c.Name, rows)
		}
	}
}

func TestSamples(t *testing.T) {
	type deal struct {
		Epsilon float64
		Edges   []int64
	}
	var vectors struct {
		Samples []struct {
			Name                string
			Records             uint64
			Settled, Disputable []deal
			Contract            deal
			Sample              bool
		}
	}
	readVectors(t, "scopes", &vectors)
	for _, c := range vectors.Samples {
		offers := func(deals ...deal) (made []*pb.PriceOffer) {
			for _, d := range deals {
				made = append(made, &pb.PriceOffer{Epsilon: d.Epsilon, Scope: &pb.Scope{Published: c.Records, Edges: d.Edges}})
			}
			return made
		}
		keys := make([]int64, c.Records)
		for i := range keys {
			keys[i] = int64(i)
		}
		if isSample(keys, offers(c.Settled...), offers(c.Disputable...), offers(c.Contract)[0]) != c.Sample {
			t.Error(c.Name)
		}
	}
}

func TestReckonings(t *testing.T) {
	var vectors struct {
		Cases []struct {
			Name  string
			Valid bool
			File  struct{ Signed []byte }
		}
	}
	readVectors(t, "receipts", &vectors)
	tried := 0
	for _, c := range vectors.Cases {
		evidence := reread(c.File.Signed, &pb.Receipt{})
		if s := reread(evidence.Settlement.Body, &pb.Settlement{}); s.Reckoning != nil {
			least, err := leastAmount(reread(evidence.Contract.Body, &pb.Contract{}), s.Reckoning)
			if tried++; (err == nil && s.Amount >= least) != c.Valid {
				t.Errorf("%s: %d, %v", c.Name, least, err)
			}
		}
	}
	if tried == 0 {
		t.Error("no receipt has a reckoning")
	}
}

func TestWorkedDeal(t *testing.T) {
	var vectors struct {
		Calls []struct {
			Call    string
			Request []byte
		}
	}
	readVectors(t, "deal", &vectors)
	var sizes []int
	for _, c := range vectors.Calls {
		if c.Call == "Agree" {
			contract := reread(reread(c.Request, &pb.Signed{}).Body, &pb.Contract{})
			commitment := reread(contract.Commitment.Body, &pb.Commitment{})
			blocks, whole := due(commitment, contract)
			if !whole || !isPart(contract.Offer, commitment.Offer) || isPart(commitment.Offer, contract.Offer) {
				t.Errorf("%v is not taken as a part of the offer", contract.Offer)
			}
			sizes = append(sizes, len(blocks))
		}
	}
	if !reflect.DeepEqual(sizes, []int{2, 4}) {
		t.Errorf("the contracts cover %v blocks", sizes)
	}
}
